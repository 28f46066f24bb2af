"""A pretraining corpus on its way from files to documents, tokens and rows of one length."""
