---
apiVersion: v1
kind: Namespace
metadata:
  name: "$NAMESPACE"
---
# Without any rule a kubelet may label and cordon its own Node, list and evict
# its own pods, and write Events.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slotup
rules:
  - apiGroups: [monok8s.io]
    resources: [osupgrades]
    verbs: [list, watch]
  # A write to this path cannot change the spec, or the metadata.
  - apiGroups: [monok8s.io]
    resources: [osupgrades/status]
    verbs: [patch]
  - apiGroups: [monok8s.io]
    resources: [osupgradelocks]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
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
    verbs: [get, list, watch, create, patch]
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
---
# Only an Event says why a pod did not start. A node that waits for the control
# plane watches kubeadm-config, which kubeadm lets it read.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: slotup-evidence
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: slotup-evidence
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: slotup-evidence}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
