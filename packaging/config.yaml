# The flags of `nibble serve`, without their dashes. `nibble serve --help=all` lists them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-model-len: auto
reasoning-parser: auto

# To serve other machines, set this, and VLLM_API_KEY in /etc/nibble/environment.
# host: 0.0.0.0
port: 8000
