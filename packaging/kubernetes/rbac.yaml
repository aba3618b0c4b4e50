# All that discovery needs: to list and watch the pods of one namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shunter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shunter
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shunter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: shunter
subjects:
  - kind: ServiceAccount
    name: shunter
