{{- if and (.Values.torchElastic).enabled (.Values.torchElastic).installCrd }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: elasticjobs.elastic.pytorch.org
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: elastic.pytorch.org
  scope: Namespaced
  names: {kind: ElasticJob, plural: elasticjobs, singular: elasticjob}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Active, type: integer, jsonPath: .status.replicaStatuses.Worker.active}
    - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
    schema:
      openAPIV3Schema:
        description: A job of the deprecated TorchElastic controller, which runs as an ElasticJob of elasticjob.dev.
        type: object
        properties: # the converter checks the fields, and an Event says what it finds
          spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
          status: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
