---
# RBAC cannot tell one node's objects from another's. This policy lets a node write only its own.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: slotup
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [monok8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [osupgradelocks, osupgradeprogresses, osupgradeprogresses/status]
  matchConditions:
    - name: by-a-node
      expression: "'system:nodes' in request.userInfo.groups"
  validations:
    - message: a node may write only its own progress objects and locks
      reason: Forbidden
      expression: >-
        [object, oldObject].all(o, o == null ||
        request.userInfo.username == 'system:node:' + o.spec.nodeName)
    - message: a progress object is named <upgrade>-<node>
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || object.kind != 'OSUpgradeProgress' ||
        [object.spec.sourceRef.name + '-' + object.spec.nodeName].all(name,
        name == object.metadata.name || size(name) > 253)
    - message: >-
        a lock is owned by its holder's Node alone, or once it has failed also by
        an OSUpgrade
      reason: Forbidden
      expression: >-
        object == null || object.kind != 'OSUpgradeLock' ||
        has(object.metadata.ownerReferences) &&
        size(object.metadata.ownerReferences) > 0 &&
        object.metadata.ownerReferences.all(owner,
        owner.kind == 'Node' && owner.name == object.spec.nodeName ||
        owner.kind == 'OSUpgrade' && object.spec.failed)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: slotup
spec:
  policyName: slotup
  validationActions: [Deny]
