# The edge image with your plant in it. Build it in the directory that holds plant.toml and the models.
ARG EDGE=steadfuse-edge

# Only the config, certificates and models are copied, so that no password or recording ends up in the image. That leaves
# out each model's archive.parquet, which holds raw training data that only retraining reads.
FROM ${EDGE} AS sifted
COPY --chown=steadfuse . /site
RUN find /site -type f ! -path /site/plant.toml ! -name '*.crt' ! -name '*.onnx' ! -name '*.safetensors' \
    ! -name model.json ! -name prognosis.json -delete

FROM ${EDGE}
COPY --from=sifted --chown=steadfuse /site /site
