# Data nodes on Kubernetes. Build launch/Dockerfile, name that image below, and run:
#
#   kubectl create secret generic rpcloader-key --from-file=key="$(rpcloader key --path)"
#   kubectl apply --filename launch/kubernetes.yaml
#
# A trainer in the same namespace, with the same key, then uses workers="dns://rpcloader-nodes".
apiVersion: v1
kind: Service
metadata:
  name: rpcloader-nodes
spec:
  clusterIP: None # Headless, so that its name has the address of each pod that is ready.
  selector:
    app: rpcloader-node
  ports:
    - { name: control, port: 6543 }
    - { name: data, port: 6544 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rpcloader-nodes
spec:
  replicas: 4
  selector:
    matchLabels:
      app: rpcloader-node
  template:
    metadata:
      labels:
        app: rpcloader-node
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000 # Lets the image's user read the secret.
      containers:
        - name: node
          image: rpcloader-node
          args: [] # More flags for the launcher.
          resources:
            # The launcher takes its number of workers and its memory from these.
            limits: { cpu: "16", memory: 32Gi }
          ports:
            - { name: control, containerPort: 6543 }
            - { name: data, containerPort: 6544 }
          readinessProbe:
            exec:
              command: ["rpcloader", "status", "127.0.0.1"]
            periodSeconds: 10
            timeoutSeconds: 15
          volumeMounts:
            # Mount the dataset too, at the path that it has in the trainer.
            - { name: key, mountPath: /run/secrets/rpcloader, readOnly: true }
      volumes:
        - name: key
          secret:
            secretName: rpcloader-key
            defaultMode: 0440
