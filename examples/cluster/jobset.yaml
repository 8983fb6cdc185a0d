# kubectl apply -f examples/cluster/jobset.yaml
#
# When a pod fails, JobSet recreates all four. Snapshots are in a hostPath, which outlives a pod
# (an emptyDir would not), and the node selector sends the new pods to the same pool of nodes.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy:
    maxRestarts: 10
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimit: 0 # One pod's failure fails the Job, which restarts the set.
          template:
            spec:
              restartPolicy: Never
              # jax.distributed finds its peers through the API. It needs `jax[k8s]` in the image,
              # and an account that may get and list pods, jobs and services.
              serviceAccountName: jax-job
              terminationGracePeriodSeconds: 300 # After SIGTERM: a step and a full checkpoint.
              nodeSelector:
                pool: train # Four nodes. One pod fills a node, by its GPUs.
              containers:
                - name: train
                  image: your-training-image
                  command:
                    - sh
                    - -c
                    # A script that stops on `should_stop` exits with 0, which JobSet takes for
                    # the end. Exit with another status there if it is to be restarted.
                    - exec python examples/flax_linen.py /checkpoints/train 100000 /snapshots
                  env:
                    - name: PERTURBAX_HOST # The node is what fails, and what keeps the snapshots.
                      valueFrom:
                        fieldRef:
                          fieldPath: spec.nodeName
                  resources:
                    limits:
                      nvidia.com/gpu: 8
                  volumeMounts:
                    - { name: snapshots, mountPath: /snapshots }
                    - { name: checkpoints, mountPath: /checkpoints }
              volumes:
                - name: snapshots
                  hostPath: { path: /dev/shm/train, type: DirectoryOrCreate }
                - name: checkpoints
                  persistentVolumeClaim: { claimName: checkpoints } # ReadWriteMany
