# docs/kubernetes.md explains these. A misspelt key is refused.

# An image built from deploy/Dockerfile, best on top of your programs' own. Empty means pretune:VERSION, as built on the node.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # such as [{name: my-registry}]

jsonLogs: true
listenAddress: 0.0.0.0  # of the probes and metrics; "[::]" in an IPv6 cluster
podLabels: {}
podAnnotations: {}
# Set these to null where the platform chooses the ids, as OpenShift does.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# One entry for each GPU model and image. Each takes any key of `worker`. With none, there is one called `default`.
pools: {}
#  h100:
#    image: my-trainer-pretune:2.11.0
#    replicas: 2
#    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}

# What every pool starts from. Maps are merged with a pool's, and lists are replaced.
worker:
  image: ""  # it must have the runtimes' PyTorch, cuDNN and cuBLAS; empty means the image above
  device: gpu  # or cpu, which times NumPy, to try the chart with no GPU
  baseline: auto  # plans must beat PyTorch's own call if the image has PyTorch; library leaves PyTorch out
  gpuResource: nvidia.com/gpu  # a pod gets one
  replicas: 1
  autoscaling:  # needs KEDA, and takes the place of `replicas`
    enabled: false
    minReplicas: 0
    maxReplicas: 8
    jobsPerWorker: 20
    pollingSeconds: 15
    cooldownSeconds: 300
  # Memory is for up to 12 compile helpers of about 300 MB each, beside the search and PyTorch. A CPU limit makes
  # them fewer.
  resources:
    requests: {cpu: 4, memory: 8Gi}
    limits: {memory: 8Gi}
  scratchSize: 4Gi  # /tmp, which holds the compilation caches
  leaseSeconds: 45
  terminationGracePeriodSeconds: 30
  runtimeClassName: ""
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  env: []

# Signed plans. One Secret may hold both keys: each pod mounts only what it needs.
signing:
  keySecret: ""  # key: key.pem, an Ed25519 private key, with which the workers sign
  trustedKeysSecret: ""  # key: trusted.pem, the public keys. To every pod, a record that none of them signed is a miss

redis:
  # Naming a Secret here leaves out the chart's own Redis, and the rest of this section is unused.
  external:
    secret: ""  # keys: url, and if needed password, sentinel-password and broker-url
    tlsSecret: ""  # key: ca.crt. It is mounted whole at /etc/pretune/tls
  image: redis:8
  # A Secret with the keys admin, fleet, runtime and perhaps producer. Without one the chart makes passwords and keeps
  # them through upgrades. That needs a cluster to ask, so name one if you deploy with `helm template` or Argo CD.
  passwordSecret: ""
  maxmemory: 2gb  # at most half the memory limit: rewriting the append-only file forks the server
  config: []  # more lines for redis.conf
  storage:  # fixed once installed
    size: 10Gi
    className: ""
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    limits: {memory: 4Gi}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

# Workloads to tune ahead of time: for each pool a Job, or with a schedule a CronJob. Each takes any key of `job`.
jobs: {}
#  resnet:
#    args: [resnet50, --batch, 128, --training]

job:
  args: []  # of `pretune submit`
  ownGpu: false  # run `pretune tune` in a pod like the pool's workers, which frees its GPU when it ends
  files: {}  # workload files by name, all of which are submitted; under 1 MiB together
  volume: {}  # a volume source for larger ones, mounted at /mnt/workloads; name them in args
  pools: []  # empty means every pool that can have a worker
  schedule: ""
  deadlineSeconds: 86400
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

# Queues what runtimes miss.
follower:
  enabled: true
  minCalls: 1
  gpuHours: 4  # a day, for each target
  effort: standard
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 512Mi}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

# Serves Prometheus and KEDA.
metrics:
  serviceMonitor: {enabled: false, labels: {}}  # needs the Prometheus Operator
  alerts: {enabled: false, labels: {}}  # a PrometheusRule over the ServiceMonitor's series
  dashboard:  # a ConfigMap for Grafana's sidecar
    enabled: false
    labels: {grafana_dashboard: "1"}
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 512Mi}
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach Redis, beside the chart's own pods.
  runtimes:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {pretune-runtime: "true"}
  producers:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {pretune-producer: "true"}
  # Who may read the metrics. KEDA's operator must be among them.
  metricsReaders:
    - namespaceSelector: {}
  # Rules for what the pods may reach, beside DNS and the chart's Redis. With an external Redis and no rule, anything.
  egress: []
