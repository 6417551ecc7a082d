---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: osupgrades.monok8s.io
spec:
  group: monok8s.io
  scope: Cluster
  names:
    kind: OSUpgrade
    plural: osupgrades
    singular: osupgrade
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Version, type: string, jsonPath: .spec.version}
        - {name: Paused, type: boolean, jsonPath: .spec.paused}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Selected, type: integer, jsonPath: .status.nodes.selected}
        - {name: Updated, type: integer, jsonPath: .status.nodes.updated}
        - {name: Failed, type: integer, jsonPath: .status.nodes.failed}
        - name: State
          type: string
          jsonPath: .status.conditions[?(@.status=="True")].type
        - name: Message
          type: string
          jsonPath: .status.conditions[?(@.status=="True")].message
      schema:
        openAPIV3Schema:
          description: >-
            The version that a set of nodes should run. Of several that select
            a node, the newest counts.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [version, catalog]
              properties:
                version:
                  description: A version from the catalog, or "stable".
                  type: string
                  maxLength: 40
                  pattern: '^(stable|[vV]?\d+((\.\d+){0,4}([-+_~][-+.~\w]+)?|(\.\d+){1,4}[A-Za-z][-+.~\w]*|(\.\d+){2,4}\.[-_~A-Za-z][-+.~\w]*))$'
                catalog:
                  description: The images to choose from.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.inline) != has(self.url)
                      message: give either inline or url
                  properties:
                    inline:
                      description: The catalog as YAML or JSON text.
                      type: string
                      maxLength: 262144
                    url:
                      description: Where the catalog is, over http or https, or in an OCI registry.
                      type: string
                      maxLength: 2048
                      pattern: '^(https?|oci(\+http)?)://\S+$'
                nodeSelector:
                  description: A label selector. Empty selects every node.
                  type: object
                  properties:
                    matchLabels:
                      type: object
                      additionalProperties: {type: string}
                    matchExpressions:
                      type: array
                      maxItems: 64
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: >-
                              (self.operator in ['In', 'NotIn']) ==
                              (has(self.values) && size(self.values) > 0)
                            message: In and NotIn need values, others take none
                        properties:
                          key: {type: string, minLength: 1}
                          operator:
                            type: string
                            enum: [In, NotIn, Exists, DoesNotExist]
                          values:
                            type: array
                            items: {type: string}
                retryNonce:
                  description: Change this to try a failed image once more.
                  type: string
                  maxLength: 253
                  default: ""
                allowDowngrade:
                  description: Lets a node that is ahead go back.
                  type: boolean
                  default: false
                paused:
                  description: Keeps nodes from starting an update.
                  type: boolean
                  default: false
                maxUnavailable:
                  description: How many nodes may be down at once.
                  type: integer
                  format: int32
                  minimum: 1
                  default: 1
                drain:
                  description: How a node is emptied before it reboots.
                  type: object
                  default: {}
                  properties:
                    enabled:
                      description: If false, nodes are not even cordoned.
                      type: boolean
                      default: true
                    timeout:
                      description: How long one attempt may take.
                      type: string
                      pattern: '^(\d{1,6}(d|h|m|s|ms) ?){1,4}$'
                      default: 10m
                    force:
                      description: Evicts pods that have no controller.
                      type: boolean
                      default: false
                    deleteEmptyDirData:
                      description: Evicts pods that have an emptyDir.
                      type: boolean
                      default: true
                soak:
                  description: >-
                    How long a finished node has to stay healthy before it frees
                    its lock.
                  type: object
                  properties:
                    canary:
                      description: For the first node with an image, such as 30m.
                      type: string
                      pattern: '^((\d{1,3}d|\d{1,5}h|\d{1,6}(m|s|ms)) ?){1,4}$'
                    others:
                      description: For each later one.
                      type: string
                      pattern: '^((\d{1,3}d|\d{1,5}h|\d{1,6}(m|s|ms)) ?){1,4}$'
                window:
                  description: When a drain may start.
                  type: object
                  nullable: true
                  required: [start, duration]
                  properties:
                    days:
                      description: On which it opens. None means every day.
                      type: array
                      maxItems: 7
                      items:
                        type: string
                        enum: [Mon, Tue, Wed, Thu, Fri, Sat, Sun]
                    start:
                      description: Such as "02:00".
                      type: string
                      pattern: '^([01]?\d|2[0-3]):[0-5]\d$'
                    duration:
                      description: Such as 2h.
                      type: string
                      pattern: '^(\d{1,6}(d|h|m|s) ?){1,4}$'
                    timeZone:
                      description: An IANA name, such as Europe/Berlin. Without it, UTC.
                      type: string
                      maxLength: 64
                      pattern: '^([-+\w]+(/[-+\w]+)*)?$'
            status:
              description: The nodes write it.
              type: object
              # A GitOps tool would take an object with no status for a finished one.
              default:
                observedGeneration: -1
                conditions:
                  - {type: Ready, status: "False", reason: New, message: no node has reported}
                  - {type: Reconciling, status: "True", reason: New, message: no node has reported}
                  - {type: Stalled, status: "False", reason: New, message: no node has reported}
              properties:
                observedGeneration: {type: integer, format: int64}
                nodes:
                  type: object
                  properties:
                    selected: {type: integer, minimum: 0}
                    updated: {type: integer, minimum: 0}
                    failed: {type: integer, minimum: 0}
                conditions:
                  description: Ready, Reconciling and Stalled; one of them is true.
                  type: array
                  maxItems: 16
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string, maxLength: 64}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string, maxLength: 64}
                      message: {type: string, maxLength: 1024}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
                keeper:
                  description: The node that keeps this status current.
                  type: string
                  maxLength: 253
                absent:
                  description: A node that the rollout waits for.
                  type: object
                  required: [node, since]
                  properties:
                    node: {type: string, maxLength: 253}
                    since: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: osupgradeprogresses.monok8s.io
spec:
  group: monok8s.io
  scope: Namespaced
  names:
    kind: OSUpgradeProgress
    plural: osupgradeprogresses
    singular: osupgradeprogress
    shortNames: [osup]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Current, type: string, jsonPath: .status.currentVersion}
        - {name: Target, type: string, jsonPath: .status.targetVersion}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Percent, type: integer, jsonPath: .status.percent}
        - {name: Updated, type: date, jsonPath: .status.lastUpdatedAt}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: One node's account of one OSUpgrade. The node writes it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeName, sourceRef]
              properties:
                nodeName: {type: string, minLength: 1, maxLength: 253}
                sourceRef:
                  description: The OSUpgrade.
                  type: object
                  required: [name]
                  properties:
                    name: {type: string, minLength: 1, maxLength: 253}
            status:
              type: object
              properties:
                phase:
                  type: string
                  enum:
                    - Pending
                    - Downloading
                    - Writing
                    - Verifying
                    - Draining
                    - Rebooting
                    - Confirming
                    - Upgrading
                    - Soaking
                    - Completed
                    - Skipped
                    - Failed
                reason:
                  description: Why it waits, was skipped or failed; one word.
                  type: string
                  maxLength: 64
                message: {type: string, maxLength: 1024}
                currentVersion: {type: string, maxLength: 40}
                targetVersion:
                  description: The final version.
                  type: string
                  maxLength: 40
                plannedPath:
                  description: The versions still to install, a reboot each.
                  type: array
                  items: {type: string, maxLength: 40}
                percent:
                  description: Of the present phase.
                  type: integer
                  minimum: 0
                  maximum: 100
                sourceGeneration:
                  description: The OSUpgrade's generation that this refers to.
                  type: integer
                  format: int64
                lastUpdatedAt: {type: string, format: date-time}
                completedAt: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: osupgradelocks.monok8s.io
spec:
  group: monok8s.io
  scope: Cluster
  names:
    kind: OSUpgradeLock
    plural: osupgradelocks
    singular: osupgradelock
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Upgrade, type: string, jsonPath: .spec.upgrade}
        - {name: Version, type: string, jsonPath: .spec.version}
        - {name: Failed, type: boolean, jsonPath: .spec.failed}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .spec.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: >-
            A node's right to go down: reboot-N, or control-plane. The node
            creates it, and deletes it when it is done.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeName]
              properties:
                nodeName: {type: string, minLength: 1, maxLength: 253}
                upgrade:
                  description: The OSUpgrade's name.
                  type: string
                  maxLength: 253
                upgradeUid: {type: string, maxLength: 64}
                version: {type: string, maxLength: 40}
                checksum: {type: string, maxLength: 64}
                failed:
                  description: The image failed on this node. No node boots it.
                  type: boolean
                  default: false
                message: {type: string, maxLength: 1024}
