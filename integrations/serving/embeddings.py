"""Serve a compressed embedding model as OpenAI's /v1/embeddings, on LitServe.

    pip install --no-compile ./runtime litserve
    python integrations/serving/embeddings.py compressed --port 8000

It listens on localhost only, and asks for no key.
"""

import argparse

import litserve
from fastapi import HTTPException

import recipemgr


class Embeddings(litserve.LitAPI):
    def __init__(self, folder, threads):
        super().__init__(spec=litserve.OpenAIEmbeddingSpec())
        self.folder, self.threads = folder, threads

    def setup(self, device):
        self.model = recipemgr.load(self.folder, self.threads)

    def decode_request(self, request):
        if request.dimensions not in (None, self.model.about["dimensions"]):
            raise HTTPException(400, f"the model has {self.model.about['dimensions']} dimensions")
        return request.ensure_list()

    def predict(self, texts):
        try:
            return self.model.encode(texts)
        except recipemgr.UserError as error:  # such as token ids in place of texts
            raise HTTPException(400, str(error)) from error


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description="Serve a compressed embedding model.")
    flags.add_argument("folder", help="what recipemgr compress wrote")
    flags.add_argument("--port", type=int, default=8000)
    flags.add_argument("--workers", type=int, default=1, help="processes, each with the model")
    flags.add_argument("--threads", type=int, default=1, help="of each worker")
    args = flags.parse_args()
    # An image model would open any path that a client sends.
    if recipemgr.load(args.folder).about["task"] != "text-embedding":
        flags.error(f"{args.folder} does not embed texts")
    api = Embeddings(args.folder, args.threads)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=args.workers)
    server.run(host="127.0.0.1", port=args.port, generate_client_file=False)
