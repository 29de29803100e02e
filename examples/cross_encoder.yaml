# A reranker made from a decoder, with LoRA adapters. It wants a GPU:
#   embedsmith train examples/cross_encoder.yaml --dataset.data_dir_list pairs.jsonl
# Every checkpoint holds the adapter and, in model/consolidated, the merged model.
recipe: TrainCrossEncoderRecipe

model:
  _target_: nemo_automodel.NeMoAutoModelCrossEncoder.from_pretrained
  pretrained_model_name_or_path: nvidia/llama-nemotron-rerank-1b-v2

peft: {dim: 16, match_all_linear: true}

dataset:
  _target_: nemo_automodel.components.datasets.llm.retrieval_dataset.RetrievalDatasetConfig
  model_type: cross_encoder
  data_dir_list: pairs.jsonl
  n_passages: 4

dataloader:
  collate_fn:
    _target_: nemo_automodel.components.datasets.llm.CrossEncoderCollator
    rerank_max_length: 384

step_scheduler: {num_epochs: 1, global_batch_size: 32}
optimizer: {_target_: torch.optim.AdamW, lr: 5.0e-5}
lr_scheduler: {lr_decay_style: cosine}
checkpoint: {checkpoint_dir: output/cross_encoder, max_recent_checkpoints: 2}
