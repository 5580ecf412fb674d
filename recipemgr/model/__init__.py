"""What holds for any ``nn.Module``: its names, its layers, and how it is called."""
