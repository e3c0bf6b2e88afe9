# One training job on a Ray cluster of its own. It needs KubeRay 1.7 or newer with the feature gate
# RayClusterMTLS, cert-manager, the image from deploy/Dockerfile in your registry, and a
# PersistentVolumeClaim named repertory-runs.
#
# Metrics stay on the head's loopback: `kubectl port-forward HEAD_POD 9464` reaches them. For a
# Prometheus in the cluster, add `--set metrics.host=0.0.0.0`. They are plain HTTP, with no token.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: repertory
spec:
  # With --resume, a retry continues the run.
  entrypoint: >-
    python /opt/repertory/deploy/train.py /opt/repertory/deploy/placement.yaml
    --env HalfCheetah-v5 --algo sac --env-steps 10000000 --run-dir /runs/halfcheetah --resume
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # This Ray asks every caller for a token, which the operator then makes and hands out.
    authOptions: {mode: token}
    # Ray's own calls carry that token, the weights and the run's settings. Leave this out only
    # where the network between pods is encrypted already.
    tlsOptions: {enabled: true}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      labels: {role: stable}
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: ray
              image: &image registry.example.com/repertory:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: repertory-runs}
    workerGroupSpecs:
      - groupName: learner
        labels: {role: learner}
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
      - groupName: actors
        labels: {role: actor}
        replicas: 1
        minReplicas: 0
        maxReplicas: 32
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                resources:
                  limits: {cpu: "8", memory: 8Gi}
