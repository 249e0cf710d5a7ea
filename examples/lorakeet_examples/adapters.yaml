# Adapters of HuggingFaceTB/SmolLM2-135M-Instruct, made by examples/train.py.
apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: pirate
spec:
  source:
    uri: ./pirate
  pinned: true
  priority: 10
---
apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: cheer
spec:
  source:
    uri: ./cheer
---
apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: json
spec:
  source:
    uri: ./json
---
# These are activated adapters, which judge a support ticket. examples/train_judges.py made them.
apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: topic
spec:
  source:
    uri: ./topic
---
apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: mood
spec:
  source:
    uri: ./mood
---
apiVersion: lorakeet.dev/v1alpha1
kind: Adapter
metadata:
  name: urgency
spec:
  source:
    uri: ./urgency
