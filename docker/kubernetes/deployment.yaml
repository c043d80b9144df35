apiVersion: apps/v1
kind: Deployment
metadata: {name: motet}
spec:
  selector: {matchLabels: {app: motet}}
  strategy:  # a rollout needs one spare GPU, and never runs below capacity
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: motet}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false  # or the Service would set MOTET_PORT to a tcp:// address
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35  # 5 s to leave the Service, up to 25 s to drain
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: motet
          image: motet
          env: [{name: MOTET_DEVICE, value: cuda}]  # so that it stops if the GPU cannot be used
          envFrom:  # any MOTET_* setting, and HF_TOKEN
            - configMapRef: {name: motet, optional: true}
            - secretRef: {name: motet, optional: true}
          ports: [{name: http, containerPort: 8000}]
          resources:
            # Encoding takes cores. See "Cores" in docs/deployment.md, and MOTET_WORKERS.
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # The port opens before the weights load, and /live passes while they do.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, subPath: models, mountPath: /var/lib/motet/models}
            - {name: cache, subPath: kernels, mountPath: /var/lib/motet/kernels}
            - {name: voices, mountPath: /var/lib/motet/voices}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: motet-cache}}
        - {name: voices, persistentVolumeClaim: {claimName: motet-voices}}
