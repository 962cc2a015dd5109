"""SGLang's transfer backend `kvferry`. SGLang finds `plugin.register` by its entry point."""
