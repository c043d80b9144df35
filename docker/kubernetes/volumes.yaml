# Both are shared by all replicas, so the storage class must offer ReadWriteMany.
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
