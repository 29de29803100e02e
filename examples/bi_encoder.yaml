# An embedding model in fixed groups, small enough for a CPU:
#   embedsmith train examples/bi_encoder.yaml --dataset.data_dir_list pairs.jsonl
# Each line of pairs.jsonl is {"query": "...", "pos_doc": "...", "neg_doc": ["...", "..."]}.
# Add `--batching passages` to encode each passage once a step and give every query more negatives.
recipe: TrainBiEncoderRecipe
temperature: 0.03

model:
  _target_: nemo_automodel.NeMoAutoModelBiEncoder.from_pretrained
  pretrained_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
  do_distributed_inbatch_negative: true

dataset:
  _target_: nemo_automodel.components.datasets.llm.retrieval_dataset.RetrievalDatasetConfig
  data_dir_list: pairs.jsonl
  n_passages: 3
  cycle_positive_docs: true

dataloader:
  collate_fn:
    _target_: nemo_automodel.components.datasets.llm.BiEncoderCollator
    q_max_len: 64
    p_max_len: 256

step_scheduler: {num_epochs: 2, global_batch_size: 16, local_batch_size: 8}
optimizer: {_target_: torch.optim.AdamW, lr: 3.0e-5}
lr_scheduler: {lr_decay_style: linear}
checkpoint: {checkpoint_dir: output/bi_encoder, max_recent_checkpoints: 2}
