from torch import nn

from stancelab import ImageBranch, ModelDefinition, ModelOutput, StanceModel, TextEncoder, TextInput


class GatedText(StanceModel):
    """Text features, gated by the image."""

    def __init__(self, settings, info, resources):
        super().__init__(settings, info, resources)
        self.text = TextEncoder(settings, resources)
        self.image = ImageBranch(settings, info, resources)
        self.gate = nn.Linear(self.image.output_size, self.text.output_size)
        self.classifier = nn.Linear(self.text.output_size, len(info.labels))

    def create_inputs(self, posts):
        return {
            "text": self.text.create_column([TextInput(post.target, post.text, post.extras) for post in posts]),
            "image": self.image.create_column([post.image for post in posts]),
        }

    def forward(self, batch):
        features = self.text(batch["text"]) * self.gate(self.image(batch["image"])).sigmoid()
        return ModelOutput(self.classifier(features), features)


GATED_TEXT = ModelDefinition(GatedText)
