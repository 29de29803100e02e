"""What each of AutoModel's keys means here: a setting of ours, nothing, or a refusal."""

from typing import Any

from embedsmith.models.folder import NEMOTRON_TEMPLATE

# Their key: our setting, and their default.
Renames = dict[str, tuple[str, Any]]
RENAMED: Renames = {
    "seed": ("seed", 42),
    "temperature": ("temperature", 1.0),
    "model.pretrained_model_name_or_path": ("base_model", None),
    "model.trust_remote_code": ("trust_remote_code", False),
    "model.extract_submodel": ("extract_submodel", None),
    "model.pooling": ("pooling", None),
    "model.is_causal": ("is_causal", None),
    "tokenizer.pretrained_model_name_or_path": ("tokenizer", None),
    "tokenizer.add_bos_token": ("add_bos_token", False),
    "tokenizer.add_eos_token": ("add_eos_token", False),
    "dataset.n_passages": ("train_n_passages", 5),
    "dataset.seed": ("data_seed", 42),
    "dataset.do_shuffle": ("shuffle_before_select", False),
    "dataset.max_train_samples": ("max_train_samples", None),
    "dataset.train_data_select_offset": ("train_data_select_offset", 0),
    "dataset.use_text_in_document": ("use_text_in_document", False),
    "dataloader.shuffle": ("shuffle", True),
    "dataloader.drop_last": ("drop_last", False),
    "step_scheduler.global_batch_size": ("global_batch_size", 32),
    "step_scheduler.local_batch_size": ("local_batch_size", 1),
    "step_scheduler.num_epochs": ("num_epochs", 10),
    "step_scheduler.max_steps": ("max_steps", None),
    "step_scheduler.ckpt_every_steps": ("checkpoint_every_steps", 100),
    "step_scheduler.save_checkpoint_every_epoch": ("save_checkpoint_every_epoch", True),
    "step_scheduler.validate_on_checkpoint": ("validate_checkpoints", True),
    "step_scheduler.val_every_steps": ("val_every_steps", None),
    "step_scheduler.log_remote_every_steps": ("log_remote_every_steps", 1),
    "step_scheduler.loss_average_window_steps": ("loss_average_window_steps", 50),
    "step_scheduler.preemption_signal": ("preemption_signal", "SIGTERM"),
    "optimizer.betas": ("adam_betas", (0.9, 0.999)),
    "optimizer.eps": ("adam_eps", 1e-8),
    "clip_grad_norm.max_norm": ("max_grad_norm", 1.0),
    "checkpoint.enabled": ("save_checkpoints", True),
    "checkpoint.checkpoint_dir": ("checkpoint_dir", "checkpoints"),
    "checkpoint.restore_from": ("restore_from", None),
    "checkpoint.is_async": ("async_checkpoints", False),
    "checkpoint.max_recent_checkpoints": ("max_recent_checkpoints", None),
    "distributed.strategy": ("strategy", "fsdp2"),
    "distributed.activation_checkpointing": ("activation_checkpointing", False),
    "compile.enabled": ("compile", None),
    "dist_env.timeout_minutes": ("timeout_minutes", 60),
}
EMBEDDER: Renames = {
    "model.l2_normalize": ("l2_normalize", None),
    "model.do_distributed_inbatch_negative": ("in_batch_negatives", False),
    "model.detach_distributed_inbatch_negatives": ("detach_remote_negatives", True),
}
COLLATORS: dict[str, Renames] = {
    "embedder": {
        "q_max_len": ("query_max_length", 512),
        "p_max_len": ("passage_max_length", 512),
        "query_prefix": ("query_prefix", ""),
        "passage_prefix": ("passage_prefix", ""),
        "use_dataset_instruction": ("use_dataset_instruction", False),
    },
    "reranker": {
        "rerank_max_length": ("rerank_max_length", 512),
        "prompt_template": ("prompt_template", NEMOTRON_TEMPLATE),
    },
}
# With a processor, these are keys of the tokenizer. What is left out is the model's own.
PROCESSORS: dict[str, Renames] = {
    "embedder": {
        "q_max_length": ("query_max_length", None),
        "p_max_length": ("passage_max_length", None),
        "query_prefix": ("query_prefix", None),
        "passage_prefix": ("passage_prefix", None),
        "max_input_tiles": ("max_input_tiles", None),
        "image_longest_edge": ("image_longest_edge", None),
    },
    "reranker": {
        "rerank_max_length": ("rerank_max_length", None),
        "image_longest_edge": ("image_longest_edge", None),
    },
}
PROCESSOR_TEMPLATES = {True: "query: {query}\n\npassage: {passage}", False: "{query}\n{passage}"}
# freeze_config's switches: the words in the names of the modules that each freezes.
FROZEN = {
    "freeze_vision_tower": "vision visual image_encoder",
    "freeze_multimodal_projector": "projector mlp1",
    "freeze_language_model": "language text llm",
    "freeze_audio_tower": "audio speech sound",
    "freeze_video_embedder": "patch_generator.video_embedder",
}
SCHEDULE: Renames = {
    "lr_scheduler.lr_warmup_steps": ("lr_warmup_steps", None),
    "lr_scheduler.lr_decay_style": ("lr_decay_style", "cosine"),
    "lr_scheduler.lr_decay_steps": ("lr_decay_steps", None),
    "lr_scheduler.init_lr": ("init_lr", None),
    "lr_scheduler.min_lr": ("min_lr", None),
}
LORA: Renames = {
    "peft.dim": ("lora_dim", 8),
    "peft.alpha": ("lora_alpha", 32),
    "peft.dropout": ("lora_dropout", 0.0),
    "peft.dropout_position": ("lora_dropout_position", "post"),
    "peft.lora_A_init": ("lora_init", "xavier"),
    "peft.use_dora": ("use_dora", False),
    "peft.target_modules": ("lora_target_modules", []),
    "peft.exclude_modules": ("lora_exclude_modules", []),
}

# These choose a kernel, a number format, a file format or how work is spread, and we choose our own.
_LOADING = "num_workers pin_memory persistent_workers prefetch_factor shuffle_buffer_size"
_PADDING = "collate_fn.padding collate_fn.pad_to_multiple_of collate_fn.return_tensors"
_KERNELS = """torch_dtype dtype attn_implementation use_liger_kernel use_sdpa_patching sdpa_method
    use_custom_llama_backend use_te_fused_mlp use_te_fused_qkv use_te_fused_siglip_layer
    disable_unused_siglip_pooling_head"""
INCIDENTAL = {
    "": "ci bi_encoder_optimization",
    "model": _KERNELS,
    "teacher_model": _KERNELS,
    "tokenizer": """padding_side trust_remote_code force_default use_fast padding pad_to_multiple_of do_pad
        export_as_stock_processor""",
    "dataset": "eval_negative_size",
    "dataloader": f"{_LOADING} {_PADDING}",
    "validation_dataset": "do_shuffle train_data_select_offset cycle_positive_docs",
    "validation_dataloader": f"{_LOADING} {_PADDING} batch_size shuffle drop_last group_by_length",
    "step_scheduler": "gc_every_steps dp_size",
    "optimizer": """fused foreach capturable set_grad_none master_weights master_weight_dtype quantize
        master_weight_bits store_param_remainders exp_avg_dtype exp_avg_sq_dtype compress_state_dict""",
    "lr_scheduler": "use_checkpoint_opt_param_scheduler override_opt_param_scheduler wd_incr_steps",
    "peft": "use_triton use_memory_efficient_lora lora_dtype",
    "checkpoint": """model_save_format save_consolidated model_cache_dir model_repo_id is_peft cpu_offload
        wait_for_staging staging_dir single_rank_consolidation consolidation_timeout_minutes v4_compatible
        best_metric_key""",
    "dist_env": "backend",
    "distributed": """_target_ dp_size dp_replicate_size sequence_parallel tp_plan mp_policy offload_policy
        autocast_dtype activation_checkpointing_scope defer_fsdp_grad_sync reshard_after_forward
        enable_compile enable_fsdp2_prefetch fsdp2_backward_prefetch_depth fsdp2_forward_prefetch_depth
        broadcast_buffers find_unused_parameters static_graph bucket_cap_mb gradient_as_bucket_view""",
}

# Their key: the values that we can honour, and the way out.
_ADAMW = "The optimizer is plain AdamW. Remove the key."
_DATA_PARALLEL = "Ranks share out the data, and with strategy fsdp2 the weights. Set it to 1."
FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "model.num_labels": ((1,), "A reranker gives each pair one score. Set it to 1."),
    "tokenizer.truncation_side": (("right",), "Texts are cut at the end. Remove the key."),
    "dataset.data_type": (("train",), "Set it to train."),
    "dataloader.group_by_length": ((False,), "Texts are packed, so it would save nothing. Remove the key."),
    "step_scheduler.start_step": ((0,), "Resume with checkpoint.restore_from."),
    "step_scheduler.start_epoch": ((0,), "Resume with checkpoint.restore_from."),
    "optimizer.bias_correction": ((True,), _ADAMW),
    "optimizer.amsgrad": ((False,), _ADAMW),
    "optimizer.maximize": ((False,), _ADAMW),
    "optimizer.decouple_lr": ((False,), _ADAMW),
    "optimizer.param_group_overrides": (([],), _ADAMW),
    "lr_scheduler.wd_incr_style": (("constant",), "Weight decay is constant. Remove the key."),
    **{f"distributed.{kind}_size": ((1,), _DATA_PARALLEL) for kind in ("tp", "cp", "pp", "ep")},
}
_ELSEWHERE = "Jobs are placed by a profile in env.toml, with --run or --batch. Remove the section."
REFUSED = {
    **dict.fromkeys(("slurm", "skypilot", "nemo_run"), _ELSEWHERE),
    "freeze_config.unfreeze_modules": "Parts cannot be unfrozen. List only what is frozen.",
    "packed_sequence": "Texts are always packed, without changing the batches. Remove the section.",
}
