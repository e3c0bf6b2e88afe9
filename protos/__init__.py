"""What passes between the roles: messages, their NumPy types, and the codec."""

import os

# With its fork support on, gRPC now and then crashes a forked child before it can exec: one of
# Ray's own processes, or an environment's simulator. No child of ours goes on using gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
