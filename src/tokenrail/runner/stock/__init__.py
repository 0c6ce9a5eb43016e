"""What the runners share for handling a model of transformers as it is."""
