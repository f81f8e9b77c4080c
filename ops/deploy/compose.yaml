# A whole pool on one machine with two GPUs. docs/deploying.md says how to start it.
# Jobs that run the model's code also need compose.sandbox.yaml, or a SandboxFusion server.
name: rollq

x-hardened: &hardened
  # It also starts a drained worker again, but `on-failure` would start nothing after a reboot.
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-rollq: &rollq
  <<: *hardened
  # `bucket` builds it for all. An image of that name in a registry is somebody else's.
  image: rollq
  pull_policy: never
  user: "10001"
  init: true
  environment:
    ROLLQ_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    ROLLQ_STORE: s3://rollq/store
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_ACCESS_KEY_ID: rollq
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in .env}
    AWS_EC2_METADATA_DISABLED: "true"
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?set it in .env}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["workers:/data"]

x-worker: &worker
  <<: *rollq
  depends_on:
    redis: {condition: service_started}
    bucket: {condition: service_completed_successfully}
  # Time to finish an update and write a checkpoint.
  stop_grace_period: 10m
  shm_size: 8gb
  healthcheck:
    test: [CMD-SHELL, "find /tmp/alive -mmin -1 | grep -q ."]
    start_period: 5m

# Reward models and logprob share the sampler's GPU, so leave them room in gpu_memory_utilization.
x-sampling-gpu: &sampling-gpu
  resources:
    reservations:
      devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${SAMPLING_GPU:-1}"]}]

services:
  generate:
    <<: *worker
    command: [worker, start, --stages, generate, --health-file, /tmp/alive]
    deploy: *sampling-gpu
  reward:
    <<: *worker
    command: [worker, start, --stages, reward, --health-file, /tmp/alive]
    deploy: *sampling-gpu
  logprob:
    <<: *worker
    command: [worker, start, --stages, logprob, --health-file, /tmp/alive]
    deploy: *sampling-gpu
  update:
    <<: *worker
    command: [worker, start, --stages, update, --health-file, /tmp/alive]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${TRAINING_GPU:-0}"]}]

  # docker compose run --rm --volume "$PWD/my-job:/job:ro" client submit /job/job.yaml
  client:
    <<: *rollq
    profiles: [client]
    restart: "no"
    command: [doctor]

  redis:
    <<: *hardened
    image: redis:7.4
    user: redis
    command: [redis-server, /etc/redis/redis.conf]
    configs:
      - {source: redis, target: /etc/redis/redis.conf}
      - {source: redis-site, target: /etc/redis/rollq-site.conf}
    volumes: ["redis:/data"]

  s3:
    <<: *hardened
    image: chrislusf/seaweedfs:4.18
    user: seaweed
    entrypoint: [weed]
    # Only its S3 side asks for a password, so only that listens on the network.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.config=/etc/seaweedfs/s3.json
    configs: [{source: s3, target: /etc/seaweedfs/s3.json}]
    volumes: ["s3:/data"]

  bucket:
    <<: *rollq
    build: {context: ../.., dockerfile: ops/deploy/Dockerfile, target: worker}
    restart: on-failure
    depends_on: [s3]
    entrypoint: [python]
    command: [-c, "import s3fs; s3fs.S3FileSystem().makedirs('rollq', exist_ok=True)"]

  postgres:
    <<: *hardened
    image: postgres:18
    user: postgres
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 5s
    volumes: ["postgres:/var/lib/postgresql"]

  mlflow:
    <<: *hardened
    image: rollq-mlflow
    pull_policy: never
    build: {context: ../.., dockerfile: ops/deploy/Dockerfile, target: mlflow}
    user: "10001"
    depends_on:
      postgres: {condition: service_healthy}
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --host=0.0.0.0
      - --workers=2
      - --allowed-hosts=mlflow:*,localhost:*,127.0.0.1:*
      - --artifacts-destination=/data/artifacts
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow:${POSTGRES_PASSWORD}@postgres/mlflow
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?set it in .env}
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/data"]

configs:
  redis: {file: redis.conf}
  redis-site:
    content: |
      bind 0.0.0.0
      requirepass ${REDIS_PASSWORD}
  s3:
    content: |
      {"identities": [{"name": "rollq", "actions": ["Admin"],
        "credentials": [{"accessKey": "rollq", "secretKey": "${S3_SECRET}"}]}]}

volumes: {mlflow: {}, postgres: {}, redis: {}, s3: {}, workers: {}}
