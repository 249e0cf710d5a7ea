{{/* Written by `make generate`. Do not edit. */}}
{{- define "lorakeet.sizeSpellings" -}}
{
  "pattern": "^((?:[0-9]{1,20}(?:\\.[0-9]{0,20})?|\\.[0-9]{1,20})(?:[eE]\\+?[0-9][0-9]?)?) *(bytes|KiB|KIB|kib|MiB|MIB|mib|GiB|GIB|gib|TiB|TIB|tib|PiB|PIB|pib|EiB|EIB|eib|kB|KB|kb|MB|mb|GB|gb|TB|tb|PB|pb|EB|eb|Ki|Mi|Gi|Ti|Pi|Ei|B|k|M|G|T|P|E|)$",
  "units": {"": 1, "B": 1, "bytes": 1, "k": 1000, "kB": 1000, "KB": 1000, "kb": 1000, "M": 1000000, "MB": 1000000, "mb": 1000000, "G": 1000000000, "GB": 1000000000, "gb": 1000000000, "T": 1000000000000, "TB": 1000000000000, "tb": 1000000000000, "P": 1000000000000000, "PB": 1000000000000000, "pb": 1000000000000000, "E": 1000000000000000000, "EB": 1000000000000000000, "eb": 1000000000000000000, "Ki": 1024, "KiB": 1024, "KIB": 1024, "kib": 1024, "Mi": 1048576, "MiB": 1048576, "MIB": 1048576, "mib": 1048576, "Gi": 1073741824, "GiB": 1073741824, "GIB": 1073741824, "gib": 1073741824, "Ti": 1099511627776, "TiB": 1099511627776, "TIB": 1099511627776, "tib": 1099511627776, "Pi": 1125899906842624, "PiB": 1125899906842624, "PIB": 1125899906842624, "pib": 1125899906842624, "Ei": 1152921504606846976, "EiB": 1152921504606846976, "EIB": 1152921504606846976, "eib": 1152921504606846976},
  "kubernetesUnits": ["", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"],
  "fault": "is not a size such as 512MiB, 2Gi or 300GB"
}
{{- end }}
{{- define "lorakeet.durationSpellings" -}}
{
  "pattern": "^(?:(?:[0-9]{1,20}(?:\\.[0-9]{0,20})?|\\.[0-9]{1,20})|(?:((?:[0-9]{1,20}(?:\\.[0-9]{0,20})?|\\.[0-9]{1,20})) *(seconds|minutes|second|minute|hours|weeks|years|secs|mins|hour|days|week|year|sec|min|hrs|day|ns|us|\u00b5s|\u03bcs|ms|hr|s|S|m|h|H|d|D|w|W|y|Y) *)+)$",
  "part": "((?:[0-9]{1,20}(?:\\.[0-9]{0,20})?|\\.[0-9]{1,20})) *(seconds|minutes|second|minute|hours|weeks|years|secs|mins|hour|days|week|year|sec|min|hrs|day|ns|us|\u00b5s|\u03bcs|ms|hr|s|S|m|h|H|d|D|w|W|y|Y) *",
  "units": {"ns": 1e-09, "us": 1e-06, "\u00b5s": 1e-06, "\u03bcs": 1e-06, "ms": 0.001, "s": 1.0, "S": 1.0, "sec": 1.0, "secs": 1.0, "second": 1.0, "seconds": 1.0, "m": 60.0, "min": 60.0, "mins": 60.0, "minute": 60.0, "minutes": 60.0, "h": 3600.0, "H": 3600.0, "hr": 3600.0, "hrs": 3600.0, "hour": 3600.0, "hours": 3600.0, "d": 86400.0, "D": 86400.0, "day": 86400.0, "days": 86400.0, "w": 604800.0, "W": 604800.0, "week": 604800.0, "weeks": 604800.0, "y": 31536000.0, "Y": 31536000.0, "year": 31536000.0, "years": 31536000.0},
  "fault": "is not a duration such as 30s, 1h30m or 7d"
}
{{- end }}
{{- define "lorakeet.quantityKeys" -}}
{
  "pools.*.idleAfter": {"kind": "duration"},
  "pools.*.adapters.deviceSize": {"kind": "size"},
  "pools.*.adapters.ramSize": {"kind": "size"},
  "pools.*.adapters.diskSize": {"kind": "size"},
  "pools.*.kv.device.size": {"kind": "size"},
  "pools.*.kv.ram.size": {"kind": "size"},
  "pools.*.kv.ram.freeFloor": {"kind": "size"},
  "pools.*.kv.fast.size": {"kind": "size"},
  "pools.*.kv.fast.maxSize": {"kind": "size"},
  "pools.*.kv.fast.dailyWriteBudget": {"kind": "size"},
  "pools.*.kv.fast.ttl": {"kind": "duration"},
  "pools.*.kv.cold.size": {"kind": "size"},
  "pools.*.kv.cold.maxSize": {"kind": "size"},
  "pools.*.kv.cold.dailyWriteBudget": {"kind": "size"},
  "pools.*.kv.cold.ttl": {"kind": "duration"},
  "pools.*.startupSeconds": {"kind": "duration", "least": 10},
  "pools.*.terminationGracePeriodSeconds": {"kind": "duration", "least": 10},
  "pools.*.modelSize": {"kind": "size"},
  "sources.maxSize": {"kind": "size"},
  "tenants.*.maxWait": {"kind": "duration"},
  "routing.maxImbalance": {"kind": "duration"},
  "agent.startupSeconds": {"kind": "duration", "least": 10},
  "agent.terminationGracePeriodSeconds": {"kind": "duration", "least": 10},
  "agent.modelSize": {"kind": "size"},
  "router.terminationGracePeriodSeconds": {"kind": "duration", "least": 10},
  "operator.resyncSeconds": {"kind": "duration", "least": 1},
  "streamTimeoutSeconds": {"kind": "duration", "least": 1, "most": 99999}
}
{{- end }}
