# The guest's first process. The kernel's command line gives SHARE, the host's folder, and FOLDER in it.
set -ex
mountpoint -q /proc || mount -t proc proc /proc
mountpoint -q /sys || mount -t sysfs sysfs /sys
mount --make-rshared /
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /dev/shm /dev/pts
mount -t tmpfs tmpfs /dev/shm
mountpoint -q /dev/pts || mount -t devpts devpts /dev/pts
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
hostname guest
echo 127.0.0.1 localhost >/etc/hosts
modprobe -a overlay br_netfilter virtio_net nf_conntrack

ip link set lo up
ip address add "$GUEST/24" dev eth0
ip link set eth0 up
ip route add default via "$HOST"
echo 1 >/proc/sys/net/ipv4/ip_forward

# Only images outlive a run.
rm -rf /var/lib/kubelet /var/lib/cni /var/log/pods /var/log/containers /var/claims
mkdir -p /etc/cni/net.d /etc/containerd $(seq -f /var/claims/%g 0 99)

cat >/etc/cni/net.d/bridge.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$PODS"}}]}
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$REGISTRY/sandbox:1"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
registry.mirrors."$REGISTRY".endpoint = ["http://$REGISTRY"]
END
cat >/etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
clusterDNS: [$GUEST]
clusterDomain: cluster.local
resolvConf: ""
failSwapOn: false
runtimeRequestTimeout: 30m
END
cat >/etc/Corefile <<END
cluster.local {
  bind $GUEST
  kubernetes {
    kubeconfig $FOLDER/kubeconfig test
  }
}
. {
  bind $GUEST
  template ANY ANY {
    rcode NXDOMAIN
  }
}
END

start() { "$@" >"$FOLDER/$1.log" 2>&1 & }
start containerd
until ctr version >/dev/null 2>&1; do sleep 1; done
ctr -n k8s.io containers list -q | xargs -r ctr -n k8s.io containers delete
# The first pull takes longer than a Deployment waits.
for image in lorakeet lorakeet-agent released-lorakeet released-lorakeet-agent; do
  ctr -n k8s.io images pull --plain-http "$REGISTRY/$image:kept" >/dev/null
done
start kubelet --config=/etc/kubelet.yaml --kubeconfig="$FOLDER/kubeconfig" --node-ip="$GUEST" \
  --housekeeping-interval=60s
start kube-proxy --kubeconfig="$FOLDER/kubeconfig" --cluster-cidr="$PODS"
start coredns -conf /etc/Corefile

# A line on the console asks for a stop that leaves the disk whole.
read -r
kill -KILL -1
echo u >/proc/sysrq-trigger
sync
echo o >/proc/sysrq-trigger
sleep infinity
