# A training config for clusters/aws.yaml and kuberay.yaml, whose nodes carry these labels.
learner: {device: cuda, labels: {role: learner}}
replay: {shards: 2, cpus: 1, labels: {role: stable}}
eval: {cpus: 1, labels: {role: stable}}
actors: {count: auto, min_count: 4, max_count: 256, labels: {role: actor}}
# A cloud node takes minutes to boot and install.
cluster: {placement_timeout_s: 1200}
