# Two nginx nodes that share one quota through Valkey. In this directory:
#
#   docker compose up --build
#   curl -i -H 'X-Api-Key: alice' http://127.0.0.1:8001/v1/ http://127.0.0.1:8002/v1/
#   docker compose exec node1 curl -s --json '{"action":"reset","zone":"api","key":"alice"}' 127.0.0.1:8081/status
name: origin-limit

x-node: &node
  build: ../..
  volumes:
    - ./node.conf:/etc/nginx/conf.d/default.conf:ro
  depends_on: [backend, valkey]

services:
  node1:
    <<: *node
    ports: ["127.0.0.1:8001:8080"]
  node2:
    <<: *node
    ports: ["127.0.0.1:8002:8080"]

  # Replace it with your application.
  backend:
    image: nginx:stable

  valkey:
    image: valkey/valkey:9.2
