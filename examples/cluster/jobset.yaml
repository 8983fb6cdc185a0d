# kubectl apply -f examples/cluster/jobset.yaml
#
# When a pod fails, Kubernetes replaces only that pod, and the other ranks restart in place.
# Snapshots are in a hostPath, which outlives a pod as an emptyDir would not, and the node selector
# sends a new pod to the same pool of nodes. docs/cluster.md has the whole story.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  network: # Each pod has a name in DNS, which its replacement takes over.
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 2 # Of all pods together, after the Job has failed.
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimitPerIndex: 3
          maxFailedIndexes: 0 # No rank can go on without another.
          podReplacementPolicy: Failed # Never two pods for one rank.
          podFailurePolicy:
            rules: # The first two use up no replacement.
              - action: Ignore # It was told to stop, and has saved.
                onExitCodes: { operator: In, values: [75] }
              - action: Ignore # It was preempted or evicted, or its node is gone.
                onPodConditions: [{ type: DisruptionTarget, status: "True" }]
              - action: FailJob # It was not killed, and restarts in place have not helped.
                onExitCodes: { operator: NotIn, values: [137, 143] }
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300 # After SIGTERM: a step and a full checkpoint.
              nodeSelector:
                pool: train # Four nodes and a spare. One pod fills a node, by its GPUs.
              containers:
                - name: train
                  image: your-training-image
                  command: [python, examples/flax_linen.py, /checkpoints/train, "100000", /snapshots]
                  env: # The rank is JOB_COMPLETION_INDEX, which Kubernetes sets.
                    - name: PERTURBAX_RANKS
                      value: "4"
                    - name: JAX_COORDINATOR_ADDRESS # JOBSET-REPLICATEDJOB-0-0.JOBSET, and a port.
                      value: train-hosts-0-0.train:61440
                    - name: RESTARTS # The example passes it to `px.initialize`.
                      value: "100"
                    - name: JAX_COMPILATION_CACHE_DIR # Shared, so that a restart need not compile.
                      value: /checkpoints/compiled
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
