apiVersion: v1
kind: Service
metadata:
  name: agent
spec:
  ports:
    - name: http
      port: 10000
      targetPort: http
