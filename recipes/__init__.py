"""The bundled recipes, installed as recipemgr.recipes."""
