# docker compose -f docker/compose.yaml up --build
# Ports are published on this machine's loopback only, which is why nothing here asks for a password.
services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "localhost:9092", "--list"]
      interval: 10s
      timeout: 15s
      retries: 12

  producer:
    build: &image
      context: ..
      dockerfile: docker/Dockerfile
    command: demo --out kafka://kafka:9092
    restart: on-failure
    depends_on:
      kafka:
        condition: service_healthy

  monitor:
    build: *image
    # Its state lives as long as the broker's topics do. In earnest, put /data on a volume.
    command: >-
      run kafka://kafka:9092/predictions --labels kafka://kafka:9092/outcomes
      --id id --time ts --label-time ts --max-delay 1m --by model --by city --window 10s --step 2s
      --alert r2<0.8 --state state.db --retain 1d --out kafka://kafka:9092/r2 --serve 0.0.0.0:8080 --no-token
    # It stops if it starts before the producer has made the topics.
    restart: on-failure
    ports: ["127.0.0.1:8080:8080"]
    depends_on: [producer]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./rules.yml:/etc/prometheus/rules.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/r2stream.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/r2stream.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/r2stream.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/r2stream.json:ro
    ports: ["127.0.0.1:3000:3000"]
