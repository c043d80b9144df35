# Both are shared by all replicas, so the storage class must offer ReadWriteMany.
# User 10001 must be able to write to them. Many CSI drivers ignore the pod's fsGroup on such
# volumes: give the driver `fsGroupPolicy: File`, or set the owner in the storage class.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: motet-cache}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: motet-voices}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 10Gi}}
