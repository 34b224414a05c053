"""fuser and `torch.compile`. These modules import Dynamo, so nothing else imports them until it is running."""
