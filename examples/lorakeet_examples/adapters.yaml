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
