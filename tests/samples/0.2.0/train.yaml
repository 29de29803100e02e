recipe: TrainBiEncoderRecipe
temperature: 0.05
model: {_target_: nemo_automodel.NeMoAutoModelBiEncoder.from_pretrained, pretrained_model_name_or_path: base}
dataset:
  _target_: nemo_automodel.components.datasets.llm.retrieval_dataset.RetrievalDatasetConfig
  data_dir_list: pairs.jsonl
  n_passages: 2
dataloader:
  collate_fn:
    _target_: nemo_automodel.components.datasets.llm.BiEncoderCollator
    q_max_len: 16
    p_max_len: 32
step_scheduler: {num_epochs: 1, global_batch_size: 2, local_batch_size: 2, ckpt_every_steps: 2}
optimizer: {_target_: torch.optim.AdamW, lr: 1.0e-3}
checkpoint: {checkpoint_dir: trained}
