# A sweep: every backend, in every environment set, at every request length, with every byte checked.
#
#   kvferry sweep -c FILE --local    both sides on this host
#   kvferry sweep -c FILE            a Slurm job on two nodes
#
# The sizes here suit a laptop. On GPUs, name your model and raise the lengths and the parallelism.

slurm:                         # not needed with --local
  job_name: kvferry-sweep
  job_time: "00:30:00"
  # partition: batch           # by default, the cluster's default
  # account: my-team
  extra_sbatch: ["--exclusive"]  # more #SBATCH lines, such as "--mem 64G"

hardware:
  memory: auto                 # gpu, host, or auto: GPU memory where torch finds a GPU
  # gpus_per_node: 4           # if given, each side's TP x PP must fit

environment:                   # not needed with --local
  work_dir: sweep-results      # both nodes must see it; a rerun resumes from what it holds
  # container_image: /images/kvferry.sqsh
  # container_mount: /data:/data
  # kvferry_repo: ~/kvferry    # build a wheel once, and install it on each node
  # kvferry_wheel_path: ~/kvferry.whl  # or install this one

test_matrix:
  combinations:                # NIXL, UCX, TCP, or on one host SHM and CUDA_IPC
    - {backend: NIXL}
    # - {backend: NIXL, nixl_plugin: LIBFABRIC}  # for AWS EFA
    - {backend: TCP}
  request_lengths: [128, 512, 2048]  # in tokens; the longest decides which set is best
  num_requests_per_length: 21  # shared among the rounds
  warmup_requests: 2           # in each round

kv_cache:
  # model: llama-3.1-8b        # a preset or a model folder, in place of the next three keys
  num_layers: 8
  num_kv_heads: 8
  head_dim: 128
  dtype: BF16                  # FP8, HALF or BF16
  tokens_per_block: 32         # or for one side: ctx_tokens_per_block, gen_tokens_per_block
  layout: HND                  # HND or NHD; or for one side: ctx_layout, gen_layout

parallel:                      # the context (prefill) and generation (decode) sides may differ
  ctx_tp: 1
  ctx_pp: 1
  gen_tp: 1
  gen_pp: 1

# Each set gets fresh processes, with UCX_TLS and the other sets' variables unset.
ucx_env_sweep:
  - name: all
    env: {UCX_TLS: all}
  - name: no_ib
    env: {UCX_TLS: "^ib"}
  - name: tcp
    env: {UCX_TLS: "tcp,cuda_copy"}

run:
  # rounds: 7                  # launches of each backend in each set; by default, enough for a verdict
  timeout_per_cell_s: 60       # all requests of one backend, set and length
  max_sweep_s: 540             # all cells of one set; too little means fewer rounds
  capture_proto_info: true     # have UCX log which transport it chose
