apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: released
  namespace: team-a
spec:
  pinned: true
  source:
    uri: /tmp/lorakeet/source
    version: b
