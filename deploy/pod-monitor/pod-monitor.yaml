apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: agent
  labels:
    app.kubernetes.io/name: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: agent
  podMetricsEndpoints:
    - port: metrics
      # A series' namespace, pod and container are those of what was measured.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        # Or cgroups outside any pod would be charged to the agent's.
        - {action: labeldrop, regex: namespace|pod|container}
