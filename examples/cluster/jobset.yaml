# kubectl apply -f examples/cluster/jobset.yaml
#
# Four pods train and one is a spare. When a pod fails, the spare takes its seat, or else the job
# shrinks to three. Kubernetes replaces only that pod, which comes back as a spare.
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
    rules:
      - name: diverged # The Job has failed by its rule for status 87.
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 5
          parallelism: 5
          backoffLimitPerIndex: 3
          maxFailedIndexes: 0 # One index that has failed for good fails the Job.
          successPolicy: # A pod exits with 0 only when the run is finished.
            rules: [{ succeededCount: 1 }]
          podReplacementPolicy: Failed # Never two pods with one index.
          podFailurePolicy:
            rules: # The first two use up no replacement.
              - action: Ignore # It was told to stop, and has saved.
                onExitCodes: { operator: In, values: [75] }
              - action: Ignore # It was preempted or evicted, or its node is gone.
                onPodConditions: [{ type: DisruptionTarget, status: "True" }]
              - action: FailJob # The training has diverged.
                onExitCodes: { operator: In, values: [87] }
              - action: FailIndex # It was not killed, and restarts in place have not helped.
                onExitCodes: { operator: NotIn, values: [137, 143] }
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300 # After SIGTERM: a step and a full checkpoint.
              nodeSelector:
                pool: train # Five nodes or more. One pod fills a node, by its GPUs.
              containers:
                - name: train
                  image: your-training-image
                  command: [python, examples/flax_linen.py, /checkpoints/train, "100000", /snapshots]
                  env: # A process's number is JOB_COMPLETION_INDEX, which Kubernetes sets.
                    - name: PERTURBAX_RANKS
                      value: "5"
                    - name: PERTURBAX_JOB_ID # Random, and the same in all pods of the Job.
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
                    - name: JAX_COORDINATOR_ADDRESS # JOBSET-REPLICATEDJOB-0-0.JOBSET, and a port.
                      value: train-hosts-0-0.train:61440
                    - name: RESTARTS # The example passes these two to `px.initialize`.
                      value: "100"
                    - name: SIZES
                      value: "4,3"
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
                    - { name: shared-memory, mountPath: /dev/shm }
              volumes:
                - name: shared-memory # A container's own has 64 MB, which is too little for NCCL.
                  emptyDir: { medium: Memory }
                - name: snapshots
                  hostPath: { path: /dev/shm/train, type: DirectoryOrCreate }
                - name: checkpoints
                  persistentVolumeClaim: { claimName: checkpoints } # ReadWriteMany
