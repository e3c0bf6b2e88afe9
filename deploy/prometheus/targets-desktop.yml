# As targets.yml, for compose.desktop.yaml.
- targets: [
    "host.docker.internal:9464", "host.docker.internal:9465", "host.docker.internal:9466",
    "host.docker.internal:9467", "host.docker.internal:9468", "host.docker.internal:9469",
    "host.docker.internal:9470", "host.docker.internal:9471", "host.docker.internal:9472",
    "host.docker.internal:9473", "host.docker.internal:9474", "host.docker.internal:9475",
    "host.docker.internal:9476", "host.docker.internal:9477", "host.docker.internal:9478",
    "host.docker.internal:9479", "host.docker.internal:9480", "host.docker.internal:9481",
    "host.docker.internal:9482", "host.docker.internal:9483", "host.docker.internal:9484",
    "host.docker.internal:9485", "host.docker.internal:9486", "host.docker.internal:9487",
    "host.docker.internal:9488", "host.docker.internal:9489", "host.docker.internal:9490",
    "host.docker.internal:9491", "host.docker.internal:9492", "host.docker.internal:9493",
    "host.docker.internal:9494", "host.docker.internal:9495",
  ]
