# Two demo instances that share one limit, at 127.0.0.1:8080 and 127.0.0.1:8081.
#
#   PROFILE=tiered docker compose up --build
#   docker compose exec postgres psql -U postgres
#   docker compose down --volumes

# The database has no published port, so only these services can use the password.
x-database-url: &database-url postgres://postgres:demo@postgres/postgres?sslmode=disable

x-profile: &profile -profile=${PROFILE:-flat}
x-psql: &psql -psql=docker compose exec postgres psql -U postgres

x-demo: &demo
  build:
    context: .
    target: demo
  environment:
    DATABASE_URL: *database-url
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  postgres:
    image: postgres:18-alpine
    environment:
      POSTGRES_PASSWORD: demo
    healthcheck:
      # Over TCP, because the image's set-up server answers on the socket before it restarts.
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=postgres"]
      interval: 2s
      timeout: 2s
      retries: 30

  migrate:
    build:
      context: .
      target: migrate
    environment:
      GOOSE_DBSTRING: *database-url
    depends_on:
      postgres:
        condition: service_healthy

  # Each listens on the port that it publishes, so that the address it prints is right.
  demo-1:
    <<: *demo
    command: ["-addr=:8080", *profile, *psql]
    ports: ["127.0.0.1:8080:8080"]

  demo-2:
    <<: *demo
    command: ["-addr=:8081", *profile, *psql]
    ports: ["127.0.0.1:8081:8081"]
