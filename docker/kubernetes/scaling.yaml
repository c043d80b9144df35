# Needs the pods' gauges in the custom metrics API, as prometheus-adapter puts them there.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: motet}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: motet}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # Anyone waiting means that the replicas are already full.
    - type: Pods
      pods:
        metric: {name: motet_queue_depth}
        target: {type: AverageValue, averageValue: "2"}
    # A new replica takes a minute or more, so this one acts earlier. Set it for your GPU and model:
    # Qwen 1.7B on an H100 runs about 25 at 100 requests a second, and 105 at 300.
    - type: Pods
      pods:
        metric: {name: motet_streams_running}
        target: {type: AverageValue, averageValue: "64"}
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: motet}
spec:
  selector: {matchLabels: {app: motet}}
  maxUnavailable: 1
