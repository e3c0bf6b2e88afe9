# One HOST:PORT for each run: the `metrics` line of `repertory status`.
- targets: ["127.0.0.1:9464"]
