apiVersion: v1
kind: Service
metadata: {name: motet}
spec:
  selector: {app: motet}
  ports: [{name: http, port: 8000, targetPort: http}]
