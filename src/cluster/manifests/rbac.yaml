---
apiVersion: v1
kind: Namespace
metadata:
  name: "$NAMESPACE"
---
# A kubelet may read and label its own Node without any rule.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slotup
rules:
  - apiGroups: [monok8s.io]
    resources: [osupgrades]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: slotup
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slotup}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slotup
  namespace: "$NAMESPACE"
rules:
  - apiGroups: [monok8s.io]
    resources: [osupgradeprogresses]
    verbs: [get, create]
  - apiGroups: [monok8s.io]
    resources: [osupgradeprogresses/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slotup
  namespace: "$NAMESPACE"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slotup}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
