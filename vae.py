from sd15_model import VAE, VAEConfig as Config  # noqa
