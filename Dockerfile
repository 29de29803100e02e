# PyPI's torch brings its own CUDA libraries, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.11-slim

# torch.compile needs a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt ".[slurm,wandb]"

RUN useradd --create-home embedsmith
USER embedsmith
WORKDIR /home/embedsmith
ENTRYPOINT ["embedsmith"]
CMD ["--help"]
