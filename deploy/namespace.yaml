apiVersion: v1
kind: Namespace
metadata:
  name: agent
  labels:
    pod-security.kubernetes.io/enforce: privileged
