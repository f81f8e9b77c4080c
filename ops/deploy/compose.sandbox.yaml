# Lets bubblewrap work, for jobs with the `code` reward or the `python` tool:
#     docker compose --file compose.yaml --file compose.sandbox.yaml up --build --detach
# Docker's defaults forbid making namespaces and mounting /proc in them. The workers still run
# without root or any capability. A job with a SandboxFusion server needs none of this.
x-sandbox: &sandbox
  security_opt: ["seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined"]

services:
  generate: *sandbox
  reward: *sandbox
