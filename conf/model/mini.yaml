name: mini
