# A small model learns a larger one's vectors and rankings, with AutoModel's losses:
#   embedsmith train examples/distillation.yaml --dataset.data_dir_list pairs.jsonl
# Without labelled pairs, use `embedsmith run DOCS -o OUT teacher_model=NAME`: see docs/training.md.
recipe: EmbeddingDistillRecipe

model:
  _target_: nemo_automodel._transformers.retrieval.RetrieverStudentWithProjection.build
  pretrained_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
  l2_normalize: true

teacher_model:
  _target_: nemo_automodel._transformers.retrieval.RetrieverTeacherEmbeddingEncoder.build
  pretrained_model_name_or_path: sentence-transformers/all-mpnet-base-v2
  l2_normalize: true

dataset:
  _target_: nemo_automodel.components.datasets.llm.retrieval_dataset.RetrievalDatasetConfig
  data_dir_list: pairs.jsonl
  n_passages: 2

dataloader:
  collate_fn:
    _target_: nemo_automodel.components.datasets.llm.BiEncoderDistillCollator
    q_max_len: 64
    p_max_len: 256

distill_loss_weight: 1.0
nce_distill_loss_weight: 1.0
projection_lr: 3.0e-3

step_scheduler: {num_epochs: 2, global_batch_size: 16, local_batch_size: 16}
optimizer: {_target_: torch.optim.AdamW, lr: 3.0e-5}
lr_scheduler: {lr_decay_style: linear}
checkpoint: {checkpoint_dir: output/distillation, max_recent_checkpoints: 2}
