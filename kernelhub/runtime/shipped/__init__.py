"""What an exported wheel puts around its kernel. The hub itself runs this only in a sandbox."""
