apiVersion: v2
name: picker
description: What chart 0.2.0 made with log.storage=claim, cut down to what an upgrade must keep
version: 0.2.0
