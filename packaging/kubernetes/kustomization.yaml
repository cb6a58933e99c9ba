# Three nginx nodes that share one quota through Valkey, in front of the service "backend".
# Build and push the image of the project's Dockerfile, and name it below. Then, in this directory:
#
#   kubectl create secret generic origin-limit --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [nginx.yaml, valkey.yaml]
images:
  - name: origin-limit
    newName: registry.example.com/origin-limit
    newTag: "1"
# The name of this map changes with the file, so an edit replaces the pods one by one.
configMapGenerator:
  - name: origin-limit
    files: [nginx.conf]
