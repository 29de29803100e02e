"""The finetune stage and the training loop."""
